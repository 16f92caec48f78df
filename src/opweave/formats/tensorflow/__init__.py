"""TensorFlow's graphs and traces. Protobuf is imported only once a file needs it, and TensorFlow never."""
