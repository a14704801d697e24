"""An audit's result as report sections and as data."""
