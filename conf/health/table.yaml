# @package _global_
columns: null  # names of the columns of a file without a header, as [a,b,c]
sheet: null  # the sheet to read, where a workbook has several
missing: null  # fill values, as [-999,65535], or [] for none; by default detected, or as in training
