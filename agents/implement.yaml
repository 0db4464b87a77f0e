id: implement
displayName: Implement
description: Makes one focused change to the code, with its tests.
allowedChildren: [research, explorer]

child:
  persona: prompts/implement-child.md
  guidance: Use it for a change with a clear scope and a way to tell that it works.
  tools: [read, search, web, exec, write, edit, skill, todo, jobs, agent-control]
