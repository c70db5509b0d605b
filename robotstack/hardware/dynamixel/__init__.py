"""Arms of Dynamixel X motors, driven through the vendor's SDK with no ROS."""
