# @package _global_
aircraft: c172p  # JSBSim's c172p, c182 or J3Cub
flights: 4  # number of flights to simulate
seconds: 300  # duration of each flight
noise: 1.0  # sensor noise, as a multiple of a small autopilot's
gust_m_s: 1.0  # standard deviation of the gust velocity in gust segments
