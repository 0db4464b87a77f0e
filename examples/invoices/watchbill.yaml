# These workers are scripts, so the example needs no key and no network.
backend: scripts
backends:
  scripts:
    type: command
    command: [python3, workers/team.py]

checks:
  ledger: python3 check.py

# These suit scripts, which are quick and cost nothing. A model needs Watchbill's own defaults.
defaults:
  idleTimeout: 3s
  maxCost: null
