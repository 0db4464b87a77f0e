id: review
displayName: Review
description: Judges a change or a plan against what was asked. Runs tests, and edits nothing.
allowedChildren: [research, explorer]

child:
  persona: prompts/review-child.md
  guidance: Use it for an independent judgement of finished work. It reports faults and does not fix them.
  tools: [read, search, exec, skill, todo, jobs, agent-control]
