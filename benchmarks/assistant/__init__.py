"""The assistant's figures. Its corpus, questions and labels are model-written and model-labelled."""
