"""From a backward pass to a clipped sum. docs/design.md has the map and the glossary."""
