"""How a law is judged: sandbox, search, compare, shrink, locate, prove. docs/architecture.md is the map."""
