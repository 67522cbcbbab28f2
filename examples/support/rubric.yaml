criteria:
  - name: resolved
    question: Did the customer get a correct answer or a clear next step?
    type: boolean
