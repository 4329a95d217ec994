name: mobilenet
norm: batch # none, batch or group
