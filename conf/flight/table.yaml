# @package _global_
time: null  # a table's time column, if its name is not recognised
state: null  # a table's state columns, as [a,b]; by default those with known names
attitude: null  # its roll, pitch and yaw columns as [a,b,c], or a quaternion's four, if their names are not recognised
controls: null  # its control columns, as [a,b]; by default ch1, servo2, aileron and the like
missing: null  # its fill values, as [-999,65535], or [] for none; by default they are detected
