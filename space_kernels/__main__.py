from space_kernels.cli.main import main

main(prog_name="space-kernels")
