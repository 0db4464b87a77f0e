backend: scripts
backends:
  scripts:
    type: command
    command: [python3, workers/team.py]

# These suit scripts, which are quick and cost nothing. A model needs Watchbill's own defaults.
defaults:
  idleTimeout: 6s
  maxStalledRestarts: 0
  questionWait: 2s
  maxCost: null
