# Whatever is granted may happen.
default: permit
