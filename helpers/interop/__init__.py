"""Our models in TransformerLens and Hugging Face, and other people's models in our tools."""
