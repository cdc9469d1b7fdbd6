"""Compile a small chat model for this CPU, and ask it a question. It needs `pip install ".[transformers]"`."""

from pydoc_data.topics import topics

import requant

texts = [text[:2000] for text in topics.values()]  # Python's own manual. Use text like your prompts.
llm = requant.compile_llm("HuggingFaceTB/SmolLM2-135M-Instruct", texts, target="cpu")
llm.save("out/language-model")
print(llm.report)

for piece in requant.load("out/language-model").stream("What is a Python list?", max_new_tokens=64, chat=True):
    print(piece, end="", flush=True)
print()
