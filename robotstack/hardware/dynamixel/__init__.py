"""This package drives arms of Dynamixel X motors through the vendor's SDK, with no ROS."""
