"""`python -m feint`."""

from feint.cli import main

main()
