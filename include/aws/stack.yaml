AWSTemplateFormatVersion: "2010-09-09"
Description: What one banditflow experiment needs on AWS. The DAG itself creates the jobs and the endpoint.

Parameters:
  Experiment:
    Type: String
    Description: The experiment's name, which is also its endpoint's. Airflow may manage only jobs named after it.
    AllowedPattern: "[a-z]([a-z0-9]|-[a-z0-9])*"
    MaxLength: 20

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    Properties:
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          - {Id: leftovers-of-failed-jobs, Status: Enabled, Prefix: store/scratch/, ExpirationInDays: 30}
          - {Id: unfinished-uploads, Status: Enabled, AbortIncompleteMultipartUpload: {DaysAfterInitiation: 1}}

  Table:
    Type: AWS::DynamoDB::Table
    Properties:
      BillingMode: PAY_PER_REQUEST
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      AttributeDefinitions:
        - {AttributeName: experiment, AttributeType: S}
        - {AttributeName: number, AttributeType: "N"}
      KeySchema:
        - {AttributeName: experiment, KeyType: HASH}
        - {AttributeName: number, KeyType: RANGE}

  StickyTable:
    Type: AWS::DynamoDB::Table
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - {AttributeName: unit, AttributeType: S}
        - {AttributeName: log_after, AttributeType: "N"}
      KeySchema:
        - {AttributeName: unit, KeyType: HASH}
      GlobalSecondaryIndexes:
        - IndexName: unlogged
          KeySchema:
            - {AttributeName: log_after, KeyType: HASH}
          Projection: {ProjectionType: KEYS_ONLY}

  DecisionStream:
    Type: AWS::KinesisFirehose::DeliveryStream
    Properties:
      DeliveryStreamType: DirectPut
      DeliveryStreamEncryptionConfigurationInput: {KeyType: AWS_OWNED_CMK}
      ExtendedS3DestinationConfiguration:
        BucketARN: !GetAtt Bucket.Arn
        RoleARN: !GetAtt FirehoseRole.Arn
        Prefix: store/decisions/
        CompressionFormat: GZIP
        BufferingHints: {IntervalInSeconds: 60, SizeInMBs: 64}

  RewardStream:
    Type: AWS::KinesisFirehose::DeliveryStream
    Properties:
      DeliveryStreamType: DirectPut
      DeliveryStreamEncryptionConfigurationInput: {KeyType: AWS_OWNED_CMK}
      ExtendedS3DestinationConfiguration:
        BucketARN: !GetAtt Bucket.Arn
        RoleARN: !GetAtt FirehoseRole.Arn
        Prefix: store/rewards/
        CompressionFormat: GZIP
        BufferingHints: {IntervalInSeconds: 60, SizeInMBs: 64}

  Database:
    Type: AWS::Glue::Database
    Properties:
      CatalogId: !Ref AWS::AccountId
      DatabaseInput:
        Name: !Join [_, !Split ["-", !Sub "banditflow-${Experiment}"]]

  Workgroup:
    Type: AWS::Athena::WorkGroup
    Properties:
      Name: !Sub banditflow-${Experiment}
      RecursiveDeleteOption: true
      WorkGroupConfiguration:
        EnforceWorkGroupConfiguration: false
        EngineVersion: {SelectedEngineVersion: Athena engine version 3}

  Repository:
    Type: AWS::ECR::Repository
    Properties:
      EmptyOnDelete: true
      ImageTagMutability: IMMUTABLE  # a new image needs a new name, or the endpoint would not be updated

  FirehoseRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: firehose.amazonaws.com}
            Action: sts:AssumeRole
      Policies:
        - PolicyName: banditflow
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [s3:GetBucketLocation, s3:ListBucket, s3:ListBucketMultipartUploads]
                Resource: !GetAtt Bucket.Arn
              - Effect: Allow
                Action: [s3:AbortMultipartUpload, s3:GetObject, s3:PutObject]
                Resource:
                  - !Sub ${Bucket.Arn}/store/decisions/*
                  - !Sub ${Bucket.Arn}/store/rewards/*

  ContainerPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: Pull the runtime image, and write SageMaker's logs.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [ecr:GetAuthorizationToken]
            Resource: "*"
          - Effect: Allow
            Action: [ecr:BatchCheckLayerAvailability, ecr:BatchGetImage, ecr:GetDownloadUrlForLayer]
            Resource: !GetAtt Repository.Arn
          - Effect: Allow
            Action: [logs:CreateLogGroup, logs:CreateLogStream, logs:DescribeLogStreams, logs:PutLogEvents]
            Resource: !Sub arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/aws/sagemaker/*
          - Effect: Allow
            Action: [cloudwatch:PutMetricData]
            Resource: "*"
            Condition: {StringLike: {"cloudwatch:namespace": ["/aws/sagemaker/*", AWS/SageMaker]}}

  JobRole:
    Type: AWS::IAM::Role
    Properties:
      ManagedPolicyArns: [!Ref ContainerPolicy]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: sagemaker.amazonaws.com}
            Action: sts:AssumeRole
      Policies:
        - PolicyName: banditflow
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [s3:ListBucket]
                Resource: !GetAtt Bucket.Arn
              - Effect: Allow
                Action: [s3:GetObject]
                Resource: !Sub ${Bucket.Arn}/store/*
              - Effect: Allow
                Action: [s3:AbortMultipartUpload, s3:PutObject]
                Resource: !Sub ${Bucket.Arn}/store/scratch/*
              - Effect: Allow
                Action: [s3:AbortMultipartUpload, s3:DeleteObject, s3:PutObject]
                Resource: !Sub ${Bucket.Arn}/store/trials/*/checkpoints/*

  ServerRole:
    Type: AWS::IAM::Role
    Properties:
      ManagedPolicyArns: [!Ref ContainerPolicy]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: sagemaker.amazonaws.com}
            Action: sts:AssumeRole
      Policies:
        - PolicyName: banditflow
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [s3:ListBucket]
                Resource: !GetAtt Bucket.Arn
              - Effect: Allow
                Action: [s3:GetObject]
                Resource:
                  - !Sub ${Bucket.Arn}/catalogue/*
                  - !Sub ${Bucket.Arn}/store/cache/*
                  - !Sub ${Bucket.Arn}/store/catalogues/*
                  - !Sub ${Bucket.Arn}/store/endpoint/*
                  - !Sub ${Bucket.Arn}/store/erased/*
                  - !Sub ${Bucket.Arn}/store/ledger/*
                  - !Sub ${Bucket.Arn}/store/models/*
                  - !Sub ${Bucket.Arn}/store/sticky/*
                  - !Sub ${Bucket.Arn}/store/joins  # no such object: a listing that finds nothing asks for it
              - Effect: Allow
                Action: [s3:PutObject]
                Resource:
                  - !Sub ${Bucket.Arn}/store/catalogues/*
                  - !Sub ${Bucket.Arn}/store/decisions/*
                  - !Sub ${Bucket.Arn}/store/erased/events-*
                  - !Sub ${Bucket.Arn}/store/rewards/*
                  - !Sub ${Bucket.Arn}/store/sticky/*
              - Effect: Allow
                Action: [dynamodb:Query]
                Resource: !GetAtt Table.Arn
              - Effect: Allow
                Action: [dynamodb:BatchGetItem, dynamodb:PutItem, dynamodb:Scan, dynamodb:UpdateItem]
                Resource:
                  - !GetAtt StickyTable.Arn
                  - !Sub ${StickyTable.Arn}/index/unlogged
              - Effect: Allow
                Action: [firehose:PutRecordBatch]
                Resource:
                  - !GetAtt DecisionStream.Arn
                  - !GetAtt RewardStream.Arn

  AirflowPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: What the DAG does. Attach it to the role or user of Airflow's AWS connection.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:GetBucketLocation, s3:GetBucketVersioning, s3:ListBucket, s3:ListBucketMultipartUploads]
            Resource: !GetAtt Bucket.Arn
          - Effect: Allow
            Action: [s3:AbortMultipartUpload, s3:GetObject, s3:ListMultipartUploadParts, s3:PutObject]
            Resource: !Sub ${Bucket.Arn}/store/*
          - Effect: Allow
            Action: [s3:GetObject]
            Resource: !Sub ${Bucket.Arn}/catalogue/*
          - Effect: Allow
            Action: [s3:DeleteObject]
            Resource:
              - !Sub ${Bucket.Arn}/store/batches/*
              - !Sub ${Bucket.Arn}/store/cache/cloudwatch/*
              - !Sub ${Bucket.Arn}/store/catalogues/*
              - !Sub ${Bucket.Arn}/store/decisions/*
              - !Sub ${Bucket.Arn}/store/erased/events-*
              - !Sub ${Bucket.Arn}/store/evaluations/*
              - !Sub ${Bucket.Arn}/store/imports/*
              - !Sub ${Bucket.Arn}/store/joins/*
              - !Sub ${Bucket.Arn}/store/lift/*
              - !Sub ${Bucket.Arn}/store/models/*
              - !Sub ${Bucket.Arn}/store/queries/*
              - !Sub ${Bucket.Arn}/store/rewards/*
              - !Sub ${Bucket.Arn}/store/scratch/*
              - !Sub ${Bucket.Arn}/store/specs/*
              - !Sub ${Bucket.Arn}/store/trials/*
          - Effect: Allow
            Action: [dynamodb:PutItem, dynamodb:Query]
            Resource: !GetAtt Table.Arn
          - Effect: Allow
            Action: [dynamodb:BatchGetItem, dynamodb:DeleteItem, dynamodb:PutItem, dynamodb:Scan, dynamodb:UpdateItem]
            Resource:
              - !GetAtt StickyTable.Arn
              - !Sub ${StickyTable.Arn}/index/unlogged
          - Effect: Allow  # batches log as servers do
            Action: [firehose:PutRecordBatch]
            Resource: !GetAtt DecisionStream.Arn
          - Effect: Allow
            Action: [athena:GetQueryExecution, athena:StartQueryExecution, athena:StopQueryExecution]
            Resource: !Sub arn:${AWS::Partition}:athena:${AWS::Region}:${AWS::AccountId}:workgroup/${Workgroup}
          - Effect: Allow
            Action: [glue:CreateTable, glue:GetDatabase, glue:GetPartitions, glue:GetTable]
            Resource:
              - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:catalog
              - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:database/${Database}
              - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:table/${Database}/*
          - Effect: Allow
            Action:
              - sagemaker:AddTags
              - sagemaker:CreateTrainingJob
              - sagemaker:DescribeTrainingJob
              - sagemaker:StopTrainingJob
            Resource: !Sub arn:${AWS::Partition}:sagemaker:${AWS::Region}:${AWS::AccountId}:training-job/${Experiment}-*
          - Effect: Allow
            Action:
              - sagemaker:AddTags
              - sagemaker:CreateEndpoint
              - sagemaker:CreateEndpointConfig
              - sagemaker:CreateModel
              - sagemaker:DeleteEndpoint
              - sagemaker:DescribeEndpoint
              - sagemaker:DescribeEndpointConfig
              - sagemaker:DescribeModel
              - sagemaker:InvokeEndpoint
              - sagemaker:UpdateEndpoint
            Resource:
              - !Sub arn:${AWS::Partition}:sagemaker:${AWS::Region}:${AWS::AccountId}:endpoint/${Experiment}
              - !Sub arn:${AWS::Partition}:sagemaker:${AWS::Region}:${AWS::AccountId}:endpoint-config/${Experiment}-*
              - !Sub arn:${AWS::Partition}:sagemaker:${AWS::Region}:${AWS::AccountId}:model/${Experiment}-*
          - Effect: Allow
            Action: [iam:PassRole]
            Resource:
              - !GetAtt JobRole.Arn
              - !GetAtt ServerRole.Arn
            Condition: {StringEquals: {"iam:PassedToService": sagemaker.amazonaws.com}}
          - Effect: Allow
            Action: [logs:DescribeLogStreams, logs:GetLogEvents]
            Resource: !Sub arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/aws/sagemaker/*
          - Effect: Allow
            Action: [cloudwatch:PutMetricData]
            Resource: "*"
            Condition: {StringEquals: {"cloudwatch:namespace": banditflow}}

Outputs:
  AirflowPolicy: {Value: !Ref AirflowPolicy}
  Bucket: {Value: !Ref Bucket}
  Database: {Value: !Ref Database}
  DecisionStream: {Value: !Ref DecisionStream}
  JobRole: {Value: !GetAtt JobRole.Arn}
  Region: {Value: !Ref "AWS::Region"}
  Repository: {Value: !GetAtt Repository.RepositoryUri}
  RewardStream: {Value: !Ref RewardStream}
  ServerRole: {Value: !GetAtt ServerRole.Arn}
  StickyTable: {Value: !Ref StickyTable}
  Table: {Value: !Ref Table}
  Workgroup: {Value: !Ref Workgroup}
