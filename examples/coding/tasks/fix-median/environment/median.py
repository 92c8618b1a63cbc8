import sys

numbers = [float(word) for word in sys.argv[1:]]
print(numbers[len(numbers) // 2])
