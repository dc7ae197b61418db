from quantstudy.cli import main

main(prog_name="quantstudy")
