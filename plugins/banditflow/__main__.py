from banditflow.cli import main

main()
