"""OpenAI's REST API for embeddings and generation, and Cohere's and Jina's for reranking."""
