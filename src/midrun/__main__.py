from midrun._cli.main import main

main()
