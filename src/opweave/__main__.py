from opweave.cli.main import main

main()
