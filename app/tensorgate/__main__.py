from tensorgate.cli.main import main

main(prog_name="tensorgate")
