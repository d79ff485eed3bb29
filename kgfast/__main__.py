from kgfast.cli import main

main()
