"""`replay` plays an agent, and so lives among the parts that do. Users look for it here."""

from reweigh.online.collecting.replay import replay as replay
