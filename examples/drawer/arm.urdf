<?xml version="1.0"?>
<!-- A gantry: three sliding axes and a peg that points down. -->
<robot name="gantry">
  <material name="steel"><color rgba="0.35 0.4 0.5 1"/></material>
  <link name="post">
    <visual><origin xyz="0 0 0.2"/><geometry><box size="0.06 0.06 0.4"/></geometry><material name="steel"/></visual>
  </link>
  <link name="bridge">
    <inertial><mass value="2"/><inertia ixx="0.01" ixy="0" ixz="0" iyy="0.01" iyz="0" izz="0.01"/></inertial>
    <visual><origin xyz="-0.3 0 0"/><geometry><box size="0.7 0.04 0.04"/></geometry><material name="steel"/></visual>
  </link>
  <link name="carriage">
    <inertial><mass value="1"/><inertia ixx="0.01" ixy="0" ixz="0" iyy="0.01" iyz="0" izz="0.01"/></inertial>
    <visual><geometry><box size="0.05 0.3 0.03"/></geometry><material name="steel"/></visual>
  </link>
  <link name="rod">
    <visual><origin xyz="0 0 0.2"/><geometry><cylinder radius="0.008" length="0.4"/></geometry></visual>
    <collision><origin xyz="0 0 0.2"/><geometry><cylinder radius="0.008" length="0.4"/></geometry></collision>
  </link>
  <joint name="x" type="prismatic">
    <parent link="post"/><child link="bridge"/><origin xyz="0.3 0 0.4"/><axis xyz="1 0 0"/>
    <limit lower="-0.25" upper="0.3"/>
  </joint>
  <joint name="y" type="prismatic">
    <parent link="bridge"/><child link="carriage"/><axis xyz="0 1 0"/><limit lower="-0.15" upper="0.15"/>
  </joint>
  <joint name="z" type="prismatic">
    <parent link="carriage"/><child link="rod"/><origin xyz="0 0 -0.25"/><axis xyz="0 0 1"/>
    <limit lower="-0.14" upper="0.1"/>
  </joint>
</robot>
