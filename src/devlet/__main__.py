from devlet.cli import main

main()
