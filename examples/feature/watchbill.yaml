backend: builder
backends:
  builder: {type: command, command: [sh, builder.sh]}
  critic: {type: command, command: [sh, critic.sh]}

checks:
  tests: python3 -m unittest
