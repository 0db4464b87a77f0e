backend: script
backends:
  script:
    type: command
    command: [sh, worker.sh]

defaults:
  maxCost: 5  # US dollars. The run pauses there.
