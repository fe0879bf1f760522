"""Which samples each rank gets at each step. That is a pure function of the data's sizes and the stream's settings.

epoch.py orders one dataset, and blend.py chooses among the parts of a Mix. A `Schedule` applies them to one rank.
"""
