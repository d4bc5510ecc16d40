"""`replay` plays an agent, and so lives among the parts that do. Users look for it here."""

from reweigh._support.registry import lookup

replay = lookup("replay")
