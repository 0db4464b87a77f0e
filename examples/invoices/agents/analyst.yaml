id: analyst
description: Sums up cleaned invoices.
child:
  tools: [read, search, exec, write]
  instructions: You write short, exact reports from CSV files. Answer with the report itself.
