"""Places a graph on unequal devices (Mayer et al., DIDL 2017, and a search beyond it). Internal."""
