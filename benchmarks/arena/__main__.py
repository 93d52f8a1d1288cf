from benchmarks.arena.play import main

main()
