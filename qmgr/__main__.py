from qmgr.cli import main

main()
