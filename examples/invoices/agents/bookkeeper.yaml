id: bookkeeper
description: Turns one office's invoice export into the common format.
child:
  tools: [read]
  instructions: >-
    You clean up invoice exports. Answer with nothing but CSV, with no code fence: the header
    invoice,customer,amount and one row for each invoice, with amounts like 1234.50.
