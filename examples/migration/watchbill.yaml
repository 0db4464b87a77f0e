backend: script
backends:
  script:
    type: command
    command: [sh, worker.sh]
