from umekomi_server.cli.main import main

main()
