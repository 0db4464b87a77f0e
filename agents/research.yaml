id: research
displayName: Research
description: Answers a question from documentation and the web, with sources. Changes nothing.

child:
  persona: prompts/research-child.md
  guidance: Use it for facts from outside the workspace. It answers once, so ask the whole question.
  tools: [read, search, web, skill, todo]
  continuation: one-shot
