"""Planning in English: GPT-2 and other language models, and logic questions like ProsQA's."""
