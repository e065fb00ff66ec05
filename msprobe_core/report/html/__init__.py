"""The pages, each one offline HTML file."""
