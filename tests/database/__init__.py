"""What recrawl does to the rows of real databases."""
