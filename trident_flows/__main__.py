from trident_flows.cli import main

main()
