"""Turns conversations into tokens and labels. Other code uses `chat_template`, and these modules do its steps:

- `source` opens the tokenizer, and `render` runs its template.
- `marks` finds a conversation's texts in the template's output.
- `format` learns the template's headers and end tokens.
- `turns` puts these together, to find each of the assistant's turns.
"""
