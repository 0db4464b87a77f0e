id: explorer
displayName: Explorer
description: Finds where things are in the workspace and how they fit together. Changes nothing.

child:
  persona: prompts/explorer-child.md
  guidance: Use it to locate code or trace a flow. It answers once, so ask the whole question.
  tools: [read, search, skill, todo]
  continuation: one-shot
