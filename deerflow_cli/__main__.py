from deerflow_cli.main import main

main()
