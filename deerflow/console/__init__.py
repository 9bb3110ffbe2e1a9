"""What the console shows beyond the API: lists with sizes, checkpoint trees, growth, Markdown."""
