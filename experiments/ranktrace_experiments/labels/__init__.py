"""Labels made by a language model, for the pooled results of stored runs."""
