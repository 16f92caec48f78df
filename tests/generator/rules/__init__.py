"""The rules that write a program's pieces. Each file is a topic, and `writing.py` finds it by itself."""
