from reweigh._collecting.replay import replay as replay
