# Run on this machine.
name: local
